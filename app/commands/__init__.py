"""The commands. Each imports torch only once it runs, so that `--help` and `ls` are quick."""
