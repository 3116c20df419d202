# yaml-language-server: $schema=../../config/schema.json
upstream: <fill in the URL of your API, such as http://127.0.0.1:3000>
store:
  # For one host, write sqlite:////var/lib/oncegate/oncegate.db. Several hosts share one postgresql:// or redis:// URL.
  url: <fill in the URL of the store>
  # Gateways with the same store and namespace replay each other's responses.
  namespace: <fill in a name for this API and environment, such as shop-production, or oncegate if you are upgrading>
