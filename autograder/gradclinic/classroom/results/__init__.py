"""What grading leaves for people: spreadsheets, feedback pages and the class report."""
