"""What the log, the report and the console tell an operator about a refusal."""
