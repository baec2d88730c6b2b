"""What the commands need from the machine: its memory, and files that survive a kill."""
