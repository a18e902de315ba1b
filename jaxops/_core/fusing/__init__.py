"""From a traced function to one kernel for its value, and one for its gradient."""
