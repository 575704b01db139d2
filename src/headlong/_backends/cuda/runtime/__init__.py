"""From kernel sources to a launch: compilation, the disk cache, arguments, tensor maps and counters."""
