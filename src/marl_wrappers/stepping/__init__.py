"""From what adapters report to an `ArrayEnv`. Only here is an agent's life decided."""
