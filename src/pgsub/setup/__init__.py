"""Making a subscription, or adding to one: checks, the schema, and the comparison of catalogs."""
