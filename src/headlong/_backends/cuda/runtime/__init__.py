"""From kernel sources to a launch: compilation, the disk cache, rehearsals, arguments, tensor maps and counters."""
