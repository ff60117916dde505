"""Why a product has the bits that it has."""
