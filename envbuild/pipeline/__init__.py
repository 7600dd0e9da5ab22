"""The main job: select, lock, download, build, test and record each cell."""
