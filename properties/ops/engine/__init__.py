"""A whole serving engine, whose every token is judged against its request's own history."""
