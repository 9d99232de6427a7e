# The options of the node and of the pull. Copy this to /etc/mmrnet, and edit the addresses.
# Each key is the name of an option. A relative path starts from this file's folder.
model: /opt/mmrnet/model
ae-title: MMRNET
send-to: PACS@192.0.2.10:104
eligible:
  - accessions=accessions.txt

# For mmrnet-node.service.
spool: /var/lib/mmrnet-node
host: 192.0.2.20
port: 11112
allow:
  - PACS@192.0.2.10

# For mmrnet-batch.service.
pull-from: PACS@192.0.2.10:104
days: 3
out: /var/lib/mmrnet-batch
