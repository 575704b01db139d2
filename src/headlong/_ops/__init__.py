"""The public functions: check the arguments, describe the call, hand it to a back end."""
