"""The stream screen, which reads the references in place and keeps nothing."""
