# kgcover writes this file. A cut-off is a batch number; null means the newest batch.
snapshot: null
training:
  through: null
  parent: null
  reuse: false
  forgotten: []
  proposed: []
context: null
rescored: 0
proposed: []
reason: The first release.
windows: {}
