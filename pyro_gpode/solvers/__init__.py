"""ODE rollouts, SDE moment equations and Euler-Maruyama."""
