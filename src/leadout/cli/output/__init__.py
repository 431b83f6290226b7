"""What the commands print: answers, notes and progress."""
