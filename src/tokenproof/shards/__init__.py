"""Running a job: workers, resumable pieces, the output folder and its manifest."""
