"""The hubs that models are downloaded from. `tutti.hub.ModelFiles` is how the rest of Tutti uses them."""
