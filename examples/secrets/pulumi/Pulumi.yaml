name: stallage-secrets
runtime: nodejs
