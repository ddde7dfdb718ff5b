"""What the commands do beside a runner, from any machine."""
