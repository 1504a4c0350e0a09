"""What single features cost: saves, resumes, FSDP, deterministic training and so on. Each runs when it is named."""
