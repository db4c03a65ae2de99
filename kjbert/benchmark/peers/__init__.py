"""Scripts that run in the environment of the peers. They import nothing from kjbert."""
