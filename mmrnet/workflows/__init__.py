"""The public function behind each command that trains, tests or reports on a model."""
