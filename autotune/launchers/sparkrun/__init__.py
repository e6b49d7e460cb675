"""The sparkrun launcher, for recipes that need a cluster. All of the study's hosts form one; the first is its head."""
