"""A seeded simulation of many agents, real proxy processes, and a provider and a store that misbehave.

`simulation` has each `agent` make an attempt over a `transport`. The provider, a `witness`, notes what
became of it, and `invariants` judges that. Meanwhile `stores` and `deployment` suffer their disasters.
"""
