"""What the server and the clients agree on: requests, replies and the model's layout."""
