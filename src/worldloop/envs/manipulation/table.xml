<!-- The table, the arm and the camera, in metres. Each task adds its own things. x points at the viewer, y to the right. -->
<mujoco>
  <option timestep="0.004" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <compiler angle="radian"/>
  <size memory="2M"/>
  <statistic extent="1" center="0 0 0"/>
  <visual>
    <quality shadowsize="1024" offsamples="4" numslices="20" numstacks="10" numquads="1"/>
    <headlight ambient=".42 .42 .42" diffuse=".25 .25 .25" specular="0 0 0"/>
    <map znear="0.05" zfar="10" shadowclip="0.7"/>
  </visual>

  <default>
    <geom friction="0.8" solref="0.008 1" solimp="0.95 0.99 0.001"/>
    <default class="drawn"><geom contype="0" conaffinity="0" mass="0"/></default>
    <default class="cube"><geom type="box" size=".02 .02 .02" mass="0.05"/></default>
    <default class="link">
      <geom contype="0" conaffinity="0" mass="0.3" rgba=".93 .93 .92 1"/>
      <joint armature="0.2" damping="25"/>
      <position kp="4000" forcerange="-80 80"/>
    </default>
    <default class="finger">
      <joint type="slide" range="0 0.042" armature="0.2" damping="12"/>
      <geom type="box" size=".011 .004 .035" pos="0 0 .025" mass="0.03" friction="1.2 .02 .002" condim="4" rgba=".2 .21 .24 1"/>
    </default>
  </default>

  <worldbody>
    <camera pos=".66 0 .66" xyaxes="0 1 0 -.57 0 .82" fovy="48"/>
    <light directional="true" pos=".2 -.3 1.2" dir="-.2 .3 -1" diffuse=".45 .44 .42" specular=".1 .1 .1"/>
    <geom type="plane" size="4 4 .1" pos="0 0 -.7" rgba=".6 .64 .68 1"/>
    <geom class="drawn" type="box" size=".02 4 2" pos="-1 0 1" rgba=".8 .84 .88 1"/>
    <geom type="box" size=".47 .55 .03" pos="-.14 0 -.03" rgba=".8 .66 .48 1"/>
    <geom class="drawn" type="box" size=".23 .33 .0002" rgba=".88 .77 .6 1"/>
    <geom class="drawn" type="cylinder" size=".075 .015" pos="-.42 .25 .015" rgba=".2 .21 .24 1"/>

    <body name="base" pos="-.42 .25 0" gravcomp="1" childclass="link">
      <joint name="swing" axis="0 0 1"/>
      <geom type="cylinder" size=".05 .05" pos="0 0 .07"/>
      <body name="upper arm" pos="0 0 .12" gravcomp="1">
        <joint name="shoulder" axis="0 1 0"/>
        <geom type="cylinder" size=".048" fromto="0 -.058 0 0 .058 0" rgba=".95 .55 .15 1"/>
        <geom type="capsule" size=".033" fromto="0 0 0 .45 0 0"/>
        <body name="forearm" pos=".45 0 0" gravcomp="1">
          <joint name="elbow" axis="0 1 0"/>
          <geom type="cylinder" size=".04" fromto="0 -.046 0 0 .046 0" rgba=".95 .55 .15 1"/>
          <geom type="capsule" size=".026" fromto="0 0 0 .45 0 0"/>
          <body name="wrist" pos=".45 0 0" gravcomp="1">
            <joint name="wrist" axis="0 1 0"/>
            <geom type="cylinder" size=".031" fromto="0 -.035 0 0 .035 0" rgba=".95 .55 .15 1"/>
            <!-- The hand's origin is the point between the fingertips. -->
            <body name="hand" pos="0 0 -.14" gravcomp="1">
              <joint name="twist" axis="0 0 1"/>
              <geom type="cylinder" size=".022" fromto="0 0 .08 0 0 .13"/>
              <geom type="box" size=".016 .053 .013" pos="0 0 .073" contype="1" conaffinity="1" rgba=".62 .65 .7 1"/>
              <body name="left finger" pos="0 -.004 0" gravcomp="1" childclass="finger">
                <joint name="left finger" axis="0 -1 0"/>
                <geom/>
              </body>
              <body name="right finger" pos="0 .004 0" gravcomp="1" childclass="finger">
                <joint name="right finger" axis="0 1 0"/>
                <geom/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
    <!-- things -->
  </worldbody>

  <contact><exclude body1="left finger" body2="right finger"/></contact>
  <equality><joint joint1="left finger" joint2="right finger" solref="0.008 1"/></equality>
  <actuator>
    <position class="link" joint="swing"/>
    <position class="link" joint="shoulder"/>
    <position class="link" joint="elbow"/>
    <position class="link" joint="wrist"/>
    <position class="link" joint="twist"/>
    <position joint="left finger" kp="500" forcerange="-10 10"/>
  </actuator>
</mujoco>
