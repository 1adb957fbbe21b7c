"""From whatever was uploaded to one clean notebook for each student. Runs none of their code."""
