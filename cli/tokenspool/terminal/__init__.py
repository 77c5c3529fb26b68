"""The input and output that commands share: flags, files, printing and exit statuses."""

EXIT_FAILED = 1
# Starting again would not help, so a supervisor should give up.
EXIT_CANNOT_START = 2
