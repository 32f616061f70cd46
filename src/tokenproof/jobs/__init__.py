"""Running a recipe: its tasks, their results, the output folder and the manifest."""
