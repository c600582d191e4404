"""What runs inside a rank: set-up, seeding, observing calls, and talking to the supervisor."""
