"""What a pipeline is and how a step is computed. Nothing here touches the network."""
