# Ranks on this machine. Its keys, and their defaults, are in easydp.config.LaunchConfig.
{}
