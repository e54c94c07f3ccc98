"""What every op stands on: back-end choice, tensor layout, registration with torch and native launches."""
