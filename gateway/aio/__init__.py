"""Small asyncio tools that several layers share."""
