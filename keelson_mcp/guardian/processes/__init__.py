"""Running children: the handle on each, the resources it holds, and the disk space it uses."""
