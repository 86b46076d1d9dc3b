"""How ranks divide a model, its gradients and its optimizer: a file for each of Paddle's stages."""
