"""Tables keyed by item or user id: features, friends, coordinates, and the files of a request."""
