"""Loop transformations, which the other layers compose into schedules."""
