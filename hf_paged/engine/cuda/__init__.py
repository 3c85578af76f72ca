"""What only a GPU needs: graphs, streams and transfers."""
