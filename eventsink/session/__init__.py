"""The session layer writes, reads, resumes, rewinds and verifies one session, on any backend."""
