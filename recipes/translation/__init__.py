"""Translation, from raw parallel text to sacreBLEU."""
