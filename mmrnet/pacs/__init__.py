"""Work beside a PACS: pull or receive studies, score them, and send the results back."""
