"""Programs modelled on the first release's example import `ProgressBar` from here."""

from sandboxd.cli.progress import ProgressBar as ProgressBar
