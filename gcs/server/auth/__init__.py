"""Who the cluster is, who a caller is, and what each may do."""
