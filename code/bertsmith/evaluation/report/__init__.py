"""What a job tells people: report.html and the model card."""
