"""JSON schemas: reading them, checking documents, and finding what masks can enforce."""
