"""What privacy and the choice of mixture do to a model's quality. A study is named as its module."""
