"""What a node can and cannot see, and how to mend each gap. It disturbs no running agent."""
