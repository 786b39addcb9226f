"""What Dynamo traces or is told. A public function imports it once it finds Dynamo at work."""
