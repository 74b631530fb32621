# Takes device alone.
