"""Budgets are limits on what a session, a tenant or a whole store may spend.

`budget` is the interface, `scope` says which responses count, and `status` is the answer. `dispatcher` hands a bus's
events and requests to the `watches` that they concern. A budget for each session counts with `spending`. Any other asks
the store's one `ledger`, which keeps a `tally` of the `charges` of the logs and of the lost requests among the
`unanswered`, and adds those of the sinks' `backlog`.
"""
