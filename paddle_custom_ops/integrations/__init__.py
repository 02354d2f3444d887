"""Runs other packages' layers on these ops. Importing it imports none of those packages."""
