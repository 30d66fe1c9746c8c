"""What every other part uses: errors, schemas and format versions."""
