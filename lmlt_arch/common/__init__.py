"""What every other folder needs: errors, files, downloads, signals and the user's code."""
